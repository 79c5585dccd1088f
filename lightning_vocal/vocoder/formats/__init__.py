"""A generator on disk: our checkpoints and exports, openvpi's folders, ONNX and OpenUtau's packages."""
