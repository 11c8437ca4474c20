# The fields of a corpus's records, by what they hold.
text: [content]
# Taken unless another field is five times as long.
passage: [raw_content, context, context_text, paragraphs, 正文, 内容, 文本, 全文, 內容]
# Taken if it is twice as long as any other.
body: [article, document, maintext, full_text, plain_text, article_body, markdown, code, story, 文章, 原文]
# Never the text while a record has other prose.
title: [headline, subtitle, subject, summary, abstract, highlights, description, desc, snippet, 标题, 標題, 题目, 摘要, 简介]
# Beside one of these, the longest field is only half of a document.
question: [instruction, prompt, input, query, q, 问题, 問題, 指令, 输入]
answer: [output, response, completion, 答案, 回答, 输出]
messages: [conversations, conversation, dialog, dialogue, turns, chat, 对话]
# Of a turn of a conversation, beside `text`.
value: [utterance, message, reasoning_content, human, user, assistant]
# Left out with no notice, while it is short.
metadata:
  [id, uuid, uid, doc_id, url, uri, link, href, source, src, source_domain, domain, date, time, timestamp,
   created, created_at, added, updated_at, date_download, language, lang, label, labels, category, type, tags,
   keywords, author, license, path, file, file_path, file_name, repo, repo_name, dump, hash, md5, sha256,
   digest, version, role, from, speaker, meta, attributes, image, 编号, 序号, 链接, 网址, 来源, 日期, 时间, 作者, 类别, 分类, 标签]
