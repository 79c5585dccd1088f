"""A generator on disk: in our checkpoints and exports, and in openvpi's."""
