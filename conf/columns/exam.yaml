# A multiple-choice exam. Of several columns for one thing, the first that a row fills is read.
question: [题目, 问题, 题干, 试题, 题目内容, 试题内容, 题目描述, 题目名称, 题面, 題目, 問題, 題幹, question text,
  question stem, stem, questions, query, problem, prompt, input, sentence, goal, ctx, statement]
passage: [context, article, paragraph, flores passage, material, reading, story, background, premise, 材料, 阅读材料,
  文章, 短文, 原文, 背景, 背景材料, 案例, 共用题干, 上下文, 段落, 閱讀材料]
options: [choices, choice, option, option list, choice list, answer choices, answer options, candidates, endings,
  mc1 targets, target scores, 选项, 备选项, 备选答案, 候选项, 选项列表, 选项内容, 選項]
answer: [答案, 正确答案, 标准答案, 参考答案, answers, correct answer, right answer, answer key, correct option,
  correct choice, correct answers, correct options, answer letter, 正确选项, 正確答案, 標準答案, 參考答案, 试题答案, 答案选项,
  answer index, answer idx, answer id, correct index, correct answer num, gold, gold answer, gold index,
  gold label, ground truth, correct, key, cop, label, labels, target]
explanation: [解析, 答案解析, 试题解析, 题目解析, 详解, 解释, rationale, solution, cot content, exp]
id: [编号, 序号, question id, qid, 题号, 题目编号, 試題編號]
subject: [科目, 学科, subject name, 科目名称, 學科]
category: [类别, 分类]
split: []
type: [question type, choice type, 题型, 题目类型, 试题类型, 題型]
# One option a column. `#` stands for its letter or its number.
"#": ["选项#", "#选项", "#项", "選項#", "option #", "choice #", "opt #", "op#", "备选项#", "备选答案#", "答案#",
  "answer #", "mc answer #", "ending #", "sol#"]
# Where the right option stands under `answer`, as in GPQA and SciQ.
"wrong#": ["incorrect answer #", "wrong answer #", "distractor #", "错误答案#", "错误选项#", "干扰项#"]
# What describes a question and is no part of it.
about: [source, src, other, metadata, meta, difficulty, level, topic, tags, year, score, exam type,
  exam class, 来源, 难度, 难易度, 知识点, 章节, 分值, 分数, 年份]
