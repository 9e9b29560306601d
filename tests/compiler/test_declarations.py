"""A bad declaration fails before any compile, and names the file, the key and the mend."""

import pytest

from support.projects import edit, run_json

MATRIX, OP = "arch_matrix.toml", "src/ops/triple/op.toml"
CALL = "\n[calls.twice]\ndoc = ''\nsteps = [{{ {} }}]\n[kernels.triple]"


@pytest.mark.parametrize(
    ("file", "old", "new", "key", "mend"),
    [
        (MATRIX, "format = 1", "format = 2", "format", "Upgrade"),
        (MATRIX, 'backend = "hip"', 'bakend = "hip"', "targets.gfx1030.bakend", "mean 'backend'"),
        (MATRIX, 'backend = "hip"', 'backend = "rocm"', "targets.gfx1030.backend", "cuda, hip"),
        (MATRIX, '"wmma11"]', '"wmma1"]', "targets.gfx1100.features", "mean 'wmma1"),
        (
            MATRIX,
            "threads = 1024",
            'threads = "1024"',
            "gfx1030.limits.threads",
            "Remove the quotes",
        ),
        (MATRIX, "threads = 1024", "threads = true", "gfx1030.limits.threads", "an integer"),
        (MATRIX, "threads = 1024, ", "", "gfx1030.limits.threads", "missing"),
        (MATRIX, '"sm_80"', '"sm_80; rm x"', "targets.sm80.arch", "like 'sm_90a'"),
        (MATRIX, '"sm103"]', '"8.6"]', "targets.sm100.serves", "sm80 serves sm86 too"),
        (MATRIX, 'like = "gfx1030"', 'like = "gfx1032"', "gfx1031.like", "earlier target"),
        (MATRIX, '"12.9"', "12.9", "lines.cu12.compiler", "a string"),
        (MATRIX, '"12.9"', '"11.8"', "lines.cu12", "builds no target"),
        (MATRIX, '"lld=22"', '"--channel=x"', "lines.rocm.packages", "no conda package"),
        (MATRIX, '["cu12"]', '["cu11"]', "wheels.cu12.lines", "mean 'cu1"),
        (MATRIX, '["cu12"]', '["cu12", "cu13"]', "wheels.cu12.lines", "one for each backend"),
        (MATRIX, '["cu12"]', '["cu12"], labelled = false', "wheels.default", "only one wheel"),
        (MATRIX, "cu12 = {", '"../x" = {', 'wheels."../x"', "cannot label"),
        (MATRIX, "[features]", "[features", "not valid TOML", "'[features'"),
        (MATRIX, "format = 1", "format =\xa01", "not valid TOML", r"'format =\xa01'"),
        (OP, "template =", "templates =", "kernels.triple.templates", "mean 'template'"),
        (OP, '["dtype"]', '["count"]', "kernels.triple.template", "Known: dtype"),
        (OP, '"size"', '"sise"', "args.count.type", "mean 'size'"),
        (OP, '"float16"]', '"half"]', "args.dtype.values", "float32, float16, bfloat16"),
        (OP, '"size"', '{ type = "size", after_stream = true }', "count.after_stream", "a default"),
        (OP, 'count = "', 'class = "', "args.class", "reserved"),
        (OP, "count % 2", "cuont % 2", '"count must be even"', "mean 'count'"),
        (OP, "ceil_div(count, width)", "count / width", "plain.grid", "ceil_div"),
        (OP, "== float32", "== 'float32'", "requires", "without quotes"),
        (OP, '"triple.h"', '"tripple.h"', "plain.header", "no file"),
        (OP, 'entry = "triple"', 'entry = "f(); g"', "plain.entry", "name of a C++ function"),
        (OP, 'threads = "width"', 'threads = "count"', "plain.threads", "compile time"),
        (OP, "width = 32", "widht = 32", "schedules.narrow.widht", "mean 'width'"),
        (OP, "width = 32", 'targets = "sm_90 gfx1109", width = 32', "narrow.targets", "mean 'gfx1"),
        (OP, "width = 32", 'needs = "wgmmaa", width = 32', "narrow.needs", "mean 'wgmma'"),
        (OP, "width = 256", "width = 2048", "schedules.wide", "gfx1030 allows 1 to 1024"),
        (
            OP,
            "threads =",
            "shared_bytes = 70000\nthreads =",
            "schedules.narrow",
            "allows 0 to 65536",
        ),
        (OP, 'cuda = "FFMA", ', "", "schedules.narrow", "no required instruction for sm80"),
        (OP, "width = 256", 'when = "count > 66", width = 256', "schedules", "count=66 on gfx1030"),
        (
            OP,
            "width = 256",
            'needs = "dot4 and not tma", width = 256',
            "schedules",
            "on sm90. Add one",
        ),
        (
            OP,
            "\n[kernels.triple]",
            CALL.format('kernel = "tripel"'),
            "steps[0].kernel",
            "mean 'triple'",
        ),
        (
            OP,
            "\n[kernels.triple]",
            CALL.format('kernel = "triple", count = 3'),
            "steps[0]",
            "must be even",
        ),
    ],
)
@pytest.mark.parametrize("command", ["plan", "build"])
def test_a_bad_declaration_is_explained(project, capsys, command, file, old, new, key, mend):
    edit(project / file, old, new)
    status, result, _ = run_json(capsys, command, "--project", project)
    assert status == 2
    assert result["error"].startswith(str(project / file))
    assert key in result["error"]
    assert mend in result["error"]
    assert not (project / "build").exists()


def test_a_gap_that_the_rules_refuse_is_no_gap(project, capsys):
    edit(project / OP, "width = 256", 'when = "count > 65", width = 256')
    assert run_json(capsys, "plan", "--project", project)[0] == 0


@pytest.mark.parametrize("file", [MATRIX, OP])
def test_files_as_windows_saves_them(project, capsys, file):
    expected = run_json(capsys, "plan", "--project", project)
    text = (project / file).read_text()
    (project / file).write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert run_json(capsys, "plan", "--project", project) == expected
    (project / file).write_bytes(text.encode("utf-16"))
    assert "Save it as UTF-8" in run_json(capsys, "plan", "--project", project)[1]["error"]


def test_an_op_in_parts(project, capsys):
    expected = run_json(capsys, "plan", "--project", project)
    part = (project / OP).rename((project / OP).with_name("kernel.toml"))
    (project / OP).write_text('parts = ["kernel.toml"]')
    assert run_json(capsys, "plan", "--project", project) == expected

    edit(part, "width = 256", "widht = 256")
    assert run_json(capsys, "plan", "--project", project)[1]["error"].startswith(str(part))
    for name in ("kernels.toml", "op.toml", "../triple/kernel.toml"):
        (project / OP).write_text(f'parts = ["{name}"]')
        error = run_json(capsys, "plan", "--project", project)[1]["error"]
        assert error.startswith(f"{project / OP}: parts: ")
        assert "Known: kernel.toml." in error


def test_a_bad_folder_name_is_blamed_on_op_toml(project, capsys):
    folder = (project / OP).parent.rename(project / "src/ops/Triple")
    (folder / "op.toml").rename(folder / "kernel.toml")
    (folder / "op.toml").write_text('parts = ["kernel.toml"]')
    error = run_json(capsys, "plan", "--project", project)[1]["error"]
    assert error.startswith(f'{folder / "op.toml"}: "(folder name)": ')


def test_a_folder_that_is_no_project(tmp_path, capsys):
    assert (
        "arch_matrix.toml: No such file"
        in run_json(capsys, "plan", "--project", tmp_path)[1]["error"]
    )
