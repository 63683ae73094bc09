"""The intermediate representation that captured, converted and loaded models share."""
