"""Settings: the grammar of their files, their table, their precedence, and what is wrong with them."""
