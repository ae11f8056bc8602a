"""The networks: point-cloud students, image teachers and their heads."""
