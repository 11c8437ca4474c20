# The columns of SFT and preference files. Of several for one column, the first listed is read.
system: [system_prompt, system_message, meta_instruction, 系统, 系统提示, 系统提示词, 系统指令, 人设]
tools: [functions, 工具, 工具列表]
history: [chat_history, conversation_history, 历史, 历史对话, 对话历史, 历史记录]
messages: [conversations, conversation, dialog, dialogue, dialogs, chat, turns, contents, data, 对话, 多轮对话, 会话, 消息]
text: [transcript, 文本]

# These are joined into one question, in this order.
prompt: [instruction, 指令, 提示词, 提示]
question: [problem, ask, 问题, 提问, 题目, 问, 用户问题, 用户提问]
query: [查询]
input: [inputs, 输入, 用户输入]
context: [passage, 上下文, 背景, 材料]
# The question, where there is no other. Beside one it is likelier a person's name.
user: [human, 用户]

output: [response, completion, solution, answer, reply, target, assistant, bot, 回答, 输出, 回复, 答案, 答复, 助手, 答, 标准答案, 参考答案, 标准回答, 模型回答, 模型回复]
reasoning: [reasoning_content, thinking, complex_cot, cot, chain_of_thought, think, thought, rationale, 思考, 思考过程, 推理, 推理过程, 思维链]

chosen: [chosen_response, response_chosen, answer_chosen, preferred_output, preferred, accepted, chosen_answer, response_j, 优选, 优选回答, 更好的回答, 好回答, 采纳, pos_resp, positive_response, good_response, 好的回答]
rejected: [rejected_response, response_rejected, answer_rejected, non_preferred_output, dispreferred, reject, rejected_answer, response_k, 拒绝, 拒绝回答, 较差的回答, 差回答, 坏回答, neg_resp, negative_response, bad_response, 差的回答]
chosen_score: [score_chosen, chosen_rating, chosen_reward, reward_chosen]
rejected_score: [score_rejected, rejected_rating, rejected_reward, reward_rejected]
outputs: [responses, completions, answers, replies, candidates, generations, all_generated_responses, targets, summaries, 候选回答, 回答列表, 候选]

# Higher is better. One for a reply, or a list for a list of replies.
label: [scores, score, rewards, reward, ratings, rating, overall_score, all_rm_scores, pm_score, quality, kto_tag, helpfulness, labels, 分数, 得分, 评分, 打分, 奖励, 质量, 标签]
# Lower is better.
rank: [ranks, ranking, rankings, 排名, 名次, 排序]
# Which of several replies is best.
winner: [better_response_id, preference, choice, best, best_index, best_idx, best_id, chosen_index, chosen_idx, chosen_id, winner_id, better, winner_model, 胜者, 获胜者, 更好, 偏好, safer_response_id]
# Below 0 the first of two replies is better, and above 0 the second.
overall_preference: [preference_strength]
