"""Build, store and open the tokenized rows that training reads."""
