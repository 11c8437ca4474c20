dp: null
