# The examples that `seatrial classifier` learns from.
text: [content, 正文, 内容, 文本, 內容, sentence, message, review, 句子, 评论]
label: [标签, 类别, labels, class, category, 分类, 標籤, 類別]
