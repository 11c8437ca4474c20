# A table of pictures and their captions.
image: [file_name, image_path, file_path, picture, img, jpg, png, file, path, 图片, 图像, 文件名]
caption: [text, txt, description, 描述, 说明, 文本]
