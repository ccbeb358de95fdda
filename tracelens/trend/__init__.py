"""A job's recordings over time: what each measured, where that changed, and which ranks are late again and again."""
