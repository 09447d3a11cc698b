"""Results for people to read: terminal tables, pages and cards."""
