#!lua
-- Adds jobs as they were elsewhere.
--
-- In:  six arguments for each; see encoding.py
-- Out: for each, whether it is here now

local answers = {}
for at = 1, #ARGV, 6 do answers[#answers + 1] = Copies.restore(ARGV, at) end
Notifications.send()
return answers
