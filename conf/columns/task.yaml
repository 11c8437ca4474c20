# A template's field that a record lacks is looked for under the other names of its line.
context: [context text, passage, article, paragraph, 文章, 材料, 原文, 上下文]
question: [query text, query, 问题, 题目]
answers: [answer, answer text, 答案, 参考答案, 标准答案]
id: [query id, question id, qid, 编号]
