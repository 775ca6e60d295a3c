#!lua
-- Adds jobs. With no flag above, a full server refuses the script before it starts.
--
-- In:  the jobs; see lib/insert.lua
-- Out: {an answer for each}, whether a wake-up was refused; or nil, if the script needs `options`

local answers = Insert.jobs(ARGV)
if not answers then return false end
-- A replay writes too, because WAIT covers only what came before its connection's last write.
if not Notifications.send() then redis.call('HSET', K.meta, 'format', Build.FORMAT) end
return {answers, Notifications.refused()}
