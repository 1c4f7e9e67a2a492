"""One job: what it runs on, its verdict, and what explains that."""
