"""The trainer that SFT, any-order SFT and RL share."""
