"""What the glue for both verl lines shares. It reads verl's config as 0.9 spells it."""
