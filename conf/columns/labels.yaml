# Questions to be answered, and their categories: posttrain.golden.questions, posttrain.labeller.labels.
question: [prompt, instruction, query, 问题, 指令, 题目, 提问]
input: [context, 输入]
category: [subcategory, kind, ability, 子类别, 类别, 分类, 能力]
