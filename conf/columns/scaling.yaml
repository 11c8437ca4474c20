# A table of runs for `scaling.table` or `scaling.predict`. A header may add a unit: `Tokens (B)`.
params: [n, parameters, model_size, 参数量, n_params, num_params, num_parameters, param_count,
  parameter_count, "#params", "#parameters", non_embedding_params, 参数, 参数数量, 参数规模, 模型参数量,
  模型参数, 模型规模, 模型大小, 參數量]
tokens: [d, training_tokens, 数据量, train_tokens, n_tokens, num_tokens, token_count, total_tokens,
  tokens_seen, trained_tokens, "#tokens", data_size, dataset_size, 训练数据量, 数据规模, 训练量, token数,
  token量, tokens数, 训练token数, 训练tokens, 词元数, 數據量]
loss: [val_loss, validation_loss, 损失, valid_loss, eval_loss, val/loss, eval/loss, test_loss,
  loss (val), loss (validation), loss (nats), final_loss, 验证损失, 验证集损失, 验证loss, 最终损失, 损失值,
  loss值, 損失]
unique_tokens: [num_unique_tokens, 唯一token数, 去重token数, 不重复数据量]
# These two are not read, and are no cause for a notice.
name: [run, run_name, model, model_name, label, 名称, 模型, 模型名称, 实验, 实验名称]
flops: [c, compute, training_flops, 计算量]
