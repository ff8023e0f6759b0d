"""The ``shardloss audit`` command. Only the command and its flags are public."""
