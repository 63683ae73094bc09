"""The C and C++ sources that put a .tflite file into a TFLite Micro project."""
