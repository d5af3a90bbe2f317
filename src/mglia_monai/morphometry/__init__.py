"""The surface, neck and parent vessel of an aneurysm, and their measurements."""
