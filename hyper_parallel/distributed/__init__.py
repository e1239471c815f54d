"""Process groups and meshes, messages between hosts, and `Agreement`, by which ranks stay in step."""
