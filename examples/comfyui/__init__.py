"""A ComfyUI node that runs a model on archkiln. Copy this folder to custom_nodes/archkiln_node."""

from archkiln.integrations import comfy as archkiln_comfy

MIN_TOKENS = {"when faster": None, "always": 0}


class UseArchkiln:
    CATEGORY = "advanced/model"
    DESCRIPTION = "Runs comfy-kitchen's ops on archkiln, and gives this model INT8 attention."
    FUNCTION = "patch"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict:
        backend = {"default": True, "tooltip": "This switch applies to every model in ComfyUI."}
        attention = {"tooltip": "Choose off if the checkpoint selects Sol attention itself."}
        return {
            "required": {
                "model": ("MODEL",),
                "backend": ("BOOLEAN", backend),
                "attention": ([*MIN_TOKENS, "off"], attention),
            }
        }

    def patch(self, model: object, backend: bool, attention: str) -> tuple[object]:
        if attention != "off":
            model = archkiln_comfy.with_attention(model, min_tokens=MIN_TOKENS[attention])
        if backend:
            archkiln_comfy.enable()
        else:
            archkiln_comfy.disable()
        return (model,)


NODE_CLASS_MAPPINGS = {"UseArchkiln": UseArchkiln}
NODE_DISPLAY_NAME_MAPPINGS = {"UseArchkiln": "Use archkiln"}
