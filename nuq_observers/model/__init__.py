"""Sites and rules, and what is done to a whole model: prepare, convert, fold and compare."""
