"""One module a format. Each describes a stored layer, and packs a module if we write it."""
