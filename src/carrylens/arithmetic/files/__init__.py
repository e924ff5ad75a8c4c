"""Reading users' problems and pairs: bytes become records (`records`), and records become problems (`reader`)."""
