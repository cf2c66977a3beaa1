"""Adapters. All use of PEFT's internals is in this folder."""
