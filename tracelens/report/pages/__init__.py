"""What tracelens says, as blocks. Each table and sentence is built here once, and every output draws it."""
