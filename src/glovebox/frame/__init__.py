"""Tables: named columns of Secrets."""
