"""GGUF models, whose weights stay quantised on the device and are dequantised at each use."""
