"""Finding TensorRT, building an engine and running one."""
