seed_everything: 0
trainer:
  max_epochs: 4
  log_every_n_steps: 5
  callbacks:
    - class_path: lightning_nanguard.NaNGuard
    - class_path: lightning_nanguard.ProgressiveResizing
      init_args:
        stages:
          - {epoch: 0, size: 4}
          - {epoch: 1, size: 8, warmup_steps: 10}
          - {epoch: 2, size: 16, freeze: [stem]}
          - {epoch: 3, unfreeze: [stem], warmup_steps: 10}
