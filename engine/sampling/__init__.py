"""The rules of sampling that every back end follows."""
