"""Files and folders: written whole, described by a record, and fetched from the Hub."""
