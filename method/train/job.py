from rainbow_padding.method.train.tuning_run import train_or_resume as train_or_resume
