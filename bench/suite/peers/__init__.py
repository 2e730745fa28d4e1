"""The peers' trainers. Each is a contender: it prints a line of JSON after every step, until it is killed."""
