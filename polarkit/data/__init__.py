"""From files as people save them to checked, split posts, and back to tables."""
