"""Small tools that several layers share. They import nothing of cutile but `grammar`."""
