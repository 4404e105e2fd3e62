"""The correction stage: removes haze or underexposure by an amount that each image determines."""
