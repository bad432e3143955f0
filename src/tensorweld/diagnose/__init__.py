"""What the compiler made of a program, why, how fast it runs and whether it is right."""
