"""Models as ONNX graphs, which --int8 runs and export.py writes. Running one needs no torch."""
