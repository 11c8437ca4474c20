mathematics:
  arithmetic:
    addition:
      ask: ["What is {a} + {b}?", "{a} 加 {b} 等于多少？"]
      numbers: {a: [1, 20], b: [1, 20]}
      answer: a + b
    multiplication:
      ask: ["What is {a} times {b}?", "一盒有 {a} 支笔，{b} 盒一共有多少支？"]
      numbers: {a: [2, 12], b: [2, 9]}
      answer: a * b
  分数: [分数加法]
code:
  lists: [reversing a list]
  排序: [冒泡排序]
