# The fields of one turn, or of one reply in a list. Of several for one field, the first listed is read.
role: [from, speaker, author, 角色]
content: [value, text, parts, message, response, answer, output, completion, reply, target, 内容, 回答, 回复, 输出, full_text, post, article]
reasoning: [reasoning_content, thinking, thought, 思考, 思考过程]
tool_calls: [function_call, function_calls]
weight: [loss, loss_mask, train, training, trainable]
# A question and its reply in one object.
user: [human, input, instruction, question, prompt, query, 用户, 问题, 输入]
assistant: [gpt, bot, moss, 助手]
system: [系统]
label: [score, scores, reward, rating, overall_score, pm_score, fine_grained_score, quality, 分数, 得分, 评分, is_best, is_chosen, is_accepted, is_correct, chosen, preferred, accepted, selected, correct]
rank: [ranking, 排名, 名次]
