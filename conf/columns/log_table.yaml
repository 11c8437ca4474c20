# The step's column in a log that is a table. Only the words of a name count.
global_step: [train_global_step, trainer_global_step, step, steps, train_step,
  iteration, iterations, iter, iters, 步数, 步, 训练步数, 迭代, 迭代次数, 迭代步数, 步骤, current_steps]
