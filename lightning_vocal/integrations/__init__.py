"""Other people's trainers and models, each in a package of its own."""
