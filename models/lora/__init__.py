"""This folder handles adapters. All use of PEFT's internals is here."""
