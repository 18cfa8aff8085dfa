from export_helpers import exported, weights  # noqa: F401 (fixtures)
