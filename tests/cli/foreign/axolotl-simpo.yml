base_model: example/model-7b-instruct
rl: simpo
rl_beta: 2.5
simpo_gamma: 1.0
cpo_alpha: 0
datasets:
  - path: example/preferences
    type: chatml.prompt_pairs
sequence_len: 2048
learning_rate: 1e-6
