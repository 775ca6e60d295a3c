#!lua flags=no-writes
-- Lists the commands that this user may not run. A script that met a refusal halfway would keep
-- its earlier writes, so a process asks before it first writes.
--
-- In:  commands
-- Out: the refused ones

-- How many arguments follow the key, where it isn't two.
local ARGUMENTS = {HGET = 1, ZSCORE = 1, ZCARD = 0, HVALS = 0, EXISTS = 0}

local refused = {}
for _, command in ipairs(ARGV) do
  local rest = {unpack({'0', '0'}, 1, ARGUMENTS[command] or 2)}
  if not redis.acl_check_cmd(command, K.jobs, unpack(rest)) then
    refused[#refused + 1] = command
  end
end
return refused
