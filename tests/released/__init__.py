"""What README.md and docs/ have promised, so that no later release breaks a user's program.

A failure here means that the change is wrong, not the test. Each release adds pins and removes
none. The pins allow additions: new optional parameters, fields, flags and keys.
"""
