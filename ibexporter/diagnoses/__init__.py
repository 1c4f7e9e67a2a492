"""All that can be wrong: each rule beside its words."""
