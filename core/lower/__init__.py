"""Making a finished trace fit for what will run it."""
