"""`tailrace dev`: a whole deployment on one machine, with servers of its own."""
